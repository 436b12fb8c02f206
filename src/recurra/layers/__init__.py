"""The NumPy front end."""
