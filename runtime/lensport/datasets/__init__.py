"""Files of prompts: reading them, and scoring lenses on them."""
