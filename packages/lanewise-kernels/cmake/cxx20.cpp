// The parts of C++20 that the core needs and that compilers gained last.
#include <bit>
#include <iterator>

int main() {
  const float zeros[] = {0};
  return []<class T>(T value) { return std::bit_cast<int>(value); }(zeros[std::ssize(zeros) - 1]);
}
