"""K models behind one interface: images and a route -> logits."""
