"""The Python API. Import its names from `jaxfid` itself."""
