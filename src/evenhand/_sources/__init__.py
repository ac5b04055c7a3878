"""Sources of rows, in memory or streamed, and the passes over them that precede accumulation."""
