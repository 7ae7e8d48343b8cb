def encode(encoder, row, index):
    """A string, a chat or a mapping as a prompt, as `generate` reads it."""
    return encoder.encode_row(encoder.columns.read(row, need_label=False), index)[0]
