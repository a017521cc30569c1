"""What an update changed in an output, for those who keep an index of its rows."""
