"""`recurra bench`: recurra beside the other libraries that are installed."""
