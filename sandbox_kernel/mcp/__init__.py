"""The MCP face. Only `toolsets` and `launch` can be imported without the `mcp` extra."""
