"""The tiled product: choosing (`tiling`), scheduling (`panels`) and computing (`kernel`)."""
