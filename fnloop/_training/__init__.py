"""The steps and plans that ship, built only from names that users have too."""
