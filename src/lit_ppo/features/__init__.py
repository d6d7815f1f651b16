"""Built-in plug-ins, one to a file. They import only the public names of `lit_ppo`."""
