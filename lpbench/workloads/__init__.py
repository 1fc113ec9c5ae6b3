"""Suite files, cases, head presets and inputs."""
