"""The communicator: argument rules, agreement on the call, and error text."""
