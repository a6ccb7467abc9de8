"""The live driver: runs the protocols over sockets and a store, on asyncio."""
