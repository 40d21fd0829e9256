"""The kernels, each behind the contract in `contract.py`. Importing this imports none of them."""
