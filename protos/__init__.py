"""The control plane's protocol and its generated code."""
