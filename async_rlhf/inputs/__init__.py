"""What a run needs besides devices: its rows, graders and agents. All is checked and opened before a worker starts."""
