"""Turn prompts and chats into token ids, and token ids into their exact bytes."""
