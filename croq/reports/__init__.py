"""Tables, pages and files that show results. They compute nothing new."""
