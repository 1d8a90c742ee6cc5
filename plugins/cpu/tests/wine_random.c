// Wine before 9 lacks bcryptprimitives.dll, whose one function every wheel that is written in Rust imports.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(PVOID bytes, ULONG count);  // which Windows documents as RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
