"""One file for each request, with a function of the same name. `requests.py` lists them."""
