"""The MCP server. The command line imports `toolsets` and `launch`, so those must not need the `mcp` extra."""
