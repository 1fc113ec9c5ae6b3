"""The run file: schema, storage, shards and pandas frames."""
