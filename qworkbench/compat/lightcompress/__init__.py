"""LightCompress's YAML files, translated into a recipe and run. docs/from-lightcompress.md lists the keys."""
