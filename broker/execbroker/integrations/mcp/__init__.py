"""A sandboxed shell tool for MCP clients."""
