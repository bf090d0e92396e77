mod conformance;
mod layers;
