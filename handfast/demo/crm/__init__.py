"""The CRM is an ordinary FastStream service. It has subjects of its own, and asks the mesh for renewal packages."""
