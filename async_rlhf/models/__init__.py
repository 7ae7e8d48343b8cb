"""The models as the workers hold them. Nothing here knows of Ray or the driver."""
