"""Files and datasets as people save them, to items."""
