"""Terminal text, HTML, Markdown, CSV, JUnit and Prometheus."""
