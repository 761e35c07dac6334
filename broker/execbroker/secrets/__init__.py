"""The one detector of secrets, for variables, settings files, the log, questions and diffs.

`shapes` judges a word by its looks, and `names` by what it is called. `search` uses both to find
secrets in text. `known` holds the values that are secret however they look, and `masking` replaces
whatever is found or known. `addresses` takes the password out of a service's address.
"""
