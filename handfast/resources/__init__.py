"""This package opens and closes resources. `handfast.contracts.resources` reads their declarations."""
