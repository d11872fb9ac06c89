"""Drawing detections and labels on images."""
