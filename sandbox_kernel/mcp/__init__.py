"""The MCP server. The command line imports `toolsets`, so that must not need the `mcp` extra."""
