"""One live session: the path of a request, both gates, launching and ownership."""
