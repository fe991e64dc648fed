"""The methods. Import them from `optim`."""
