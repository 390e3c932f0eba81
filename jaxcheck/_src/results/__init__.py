"""Result types and their printed reports."""
