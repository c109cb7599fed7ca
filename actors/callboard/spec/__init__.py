"""What users define: agents, tools and models."""
