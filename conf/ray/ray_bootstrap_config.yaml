# A Ray head that finds this file in its HOME does not request the cloud metadata addresses.
{}
