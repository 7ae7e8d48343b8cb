"""Between text and tokens: tokenizers, chat templates, and the parsing of replies."""
