"""The recurrent operator."""
