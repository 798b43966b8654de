"""The two ways to use a mesh: `Mesh` publishes events and reads runs, and `Service` hosts agents."""
