"""The extension, the choice of backend, and facts about the machine."""
