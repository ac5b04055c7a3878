"""Utilities that every layer uses: exceptions, validation, text formatting, file output and parallel execution."""
