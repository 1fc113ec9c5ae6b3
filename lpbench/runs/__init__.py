"""The run file: schema, storage, baselines, shards and pandas frames."""
