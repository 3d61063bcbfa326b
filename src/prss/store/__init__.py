"""What we write, each format with its migration."""
