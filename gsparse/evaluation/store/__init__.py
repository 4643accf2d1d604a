"""What measurements leave behind, and how it is kept on disk."""
