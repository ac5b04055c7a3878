"""Renders stored results as text, HTML, Markdown, Excel and figures. It computes no estimates."""
