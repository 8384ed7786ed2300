"""A reader for each format of transcript. `catalog` lists them."""
