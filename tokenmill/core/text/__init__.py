"""From users' text, chats or ids to the exact tokens that a model was trained on."""
