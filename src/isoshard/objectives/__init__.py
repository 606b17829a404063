"""What a model is trained to do. An objective knows no layout."""
