"""Control: small networks that learn gym environments. docs/control.md describes it."""
