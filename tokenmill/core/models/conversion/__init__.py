"""What an architecture builds on to say how its transformers folders become GGUFs."""
