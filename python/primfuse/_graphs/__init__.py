"""Reading FX graphs. Nothing here changes one."""
