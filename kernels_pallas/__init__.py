"""The hot ops of jaxinfer. Each folder holds a plain-JAX version, a file per back end and a selector."""
